"""Turns a program for one sample into one for many, and differentiates it."""
