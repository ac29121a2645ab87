"""The methods' claims, put to the test. Each module is one command: python -m experiments.NAME [--quick]"""
