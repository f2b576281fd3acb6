def who():
    return __file__
