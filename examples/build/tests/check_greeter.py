import unittest

from greeter import greet


class Greeting(unittest.TestCase):
    def test_names_the_person(self):
        self.assertEqual(greet(" you "), "Hello, you!")

    def test_greets_the_world_when_nobody_is_named(self):
        self.assertEqual(greet(""), "Hello, world!")
