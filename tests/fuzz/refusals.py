"""Sorts refusals into those that nothing could avoid and those that a better compiler would."""

import re
import warnings
from enum import Enum

import scg
from tests.fuzz.graphs import Declaring
from tests.fuzz.programs import Draw, Loop, parameters


class Kind(Enum):
    STAIRCASE = "a staircase"
    BLACK_BOX = "a black box"
    FORCED = "an estimator forced by the user"
    SINGULAR = "a singular point"
    OTHER = "any other reason"


def classify(program, error):
    """Return a refusal's kind and its reason. An estimator is to blame only if the graph is accepted without it."""
    if isinstance(error, scg.NumericalError):
        return Kind.SINGULAR, "a `NumericalError`"
    free = program._replace(statements=without_estimators(program.statements))
    if free != program and (error := refusal_of(free)) is None:
        return Kind.FORCED, Kind.FORCED.value
    message = str(error)
    if "is a staircase" in message:
        return Kind.STAIRCASE, Kind.STAIRCASE.value
    if "reaches a black box in" in message:
        return Kind.BLACK_BOX, Kind.BLACK_BOX.value
    return Kind.OTHER, reason_in(message)


def without_estimators(statements):
    def freed(statement):
        if isinstance(statement, Loop):
            return statement._replace(body=without_estimators(statement.body))
        return statement._replace(estimator=None) if isinstance(statement, Draw) else statement

    return tuple(map(freed, statements))


def refusal_of(program):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            s = scg.surrogate(Declaring(program, program.samples).graph, program.samples, backend="autograd")
            s.grad(seed=1) if program.order == 1 else s.hvp(parameters(program), seed=1)
        except scg.BiasError as error:
            return error
        except scg.NumericalError:
            pass
    return None


def reason_in(message):
    """Return why the jump is not solved, without the names and places that differ from graph to graph."""
    if found := re.search(r"not solved for a draw, as (.*?)\.?$", message, re.M):
        reason = found[1]
    elif "support moves" in message:
        reason = "the support of a node that is not pathwise moves"
    else:
        found = re.search(r"reaches (.*?) in ", message)
        reason = f"it reaches {found[1]}" if found else message
    return re.sub(r"'[a-z]\d*'", "X", re.sub(r",? at \S+:\d+.*", "", reason.splitlines()[0]))
