"""Named like a module that the worker has loaded."""


def who():
    return __file__
