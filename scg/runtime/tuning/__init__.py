"""Pilot runs, which measure what no rule can tell, and the choices that follow from them.

A pilot has noise of its own, from a fixed seed. So no choice depends on the samples that it is applied to, and each is
a function of the call's arguments. Work is counted and never timed, so threads and workers change nothing either.
"""
