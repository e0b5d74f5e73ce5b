"""The built-in kinds of source, and the terms that a Bayesian fusion tries. Shared code imports none of them."""

from consilience.models.crowds.source import Crowd
from consilience.models.crowds.term import PoolTerm
from consilience.models.shift.fading import FadingTerm
from consilience.models.sources.answer import Answer
from consilience.models.sources.base import Source
from consilience.models.sources.category import Category
from consilience.models.sources.embedding import Embedding
from consilience.models.sources.features import Features
from consilience.models.sources.measurement import Measurement
from consilience.models.sources.scores import Scores
from consilience.models.terms.covariance import CovarianceTerm
from consilience.models.terms.interactions import InteractionTerm
from consilience.models.trust.parameters import Term

SOURCES: tuple[type[Source], ...] = (Crowd, Answer, Category, Embedding, Features, Measurement, Scores)
#: These come after the others, and after the check that the fusion beats its best source.
LAST_TERMS: tuple[type[Term], ...] = (FadingTerm,)
TERMS: tuple[type[Term], ...] = (InteractionTerm, PoolTerm, CovarianceTerm)
