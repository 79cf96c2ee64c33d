"""The diagrams on three distinct units that lead in 1/width are stars, and so sums of outer products."""

from collections import Counter

from cumulantnet.diagrams.diagram import Term
from cumulantnet.diagrams.enumeration import general_diagrams


def centre(term: Term) -> int:
    """The output that every arm of a star reaches."""
    (found,) = (i for i in range(term.order) if all(row[i] for row in term.cumulants))
    return found


def placements(indices: str) -> Counter[tuple[str, str]]:
    """The terms of the star of covariances at these three indices, as the centre's index and those of the arms."""
    (star,) = general_diagrams(3, 2, input_order=2)
    return Counter((indices[i], indices[:i] + indices[i + 1 :]) for i in map(centre, star.terms()))
