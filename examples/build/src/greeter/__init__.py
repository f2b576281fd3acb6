def greet(name):
    return f"Hello, {name.strip() or 'world'}!"
