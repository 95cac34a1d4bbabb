"""Hypothesis strategies for schemes and tensors."""

import torch
from hypothesis import strategies as st

from quantmill import Scheme
from quantmill.formats.scales import SCALES
from quantmill.formats.values import VALUES

from tests.support.helpers import DTYPES

EXTENTS = st.sampled_from([-1, 1, 2, 3, 7, 16, 24, 32, 33, 64, 128, 1000])


@st.composite
def draw_scheme(draw, rank=3):
    value_type = draw(st.sampled_from(list(VALUES.values())))
    block = draw(st.none() | st.lists(EXTENTS, min_size=1, max_size=rank).map(tuple) | st.tuples(EXTENTS))
    scale = draw(st.sampled_from(list(SCALES)))
    return Scheme(
        value_type.name,
        block=block,
        scale=scale,
        two_level=block is not None and scale in ("f16", "ue4m3") and draw(st.booleans()),
        store=draw(st.sampled_from(["u32", "native"])) if value_type.bits == 8 or value_type.minifloat else "u32",
        packed_dim=draw(st.integers(0, rank - 1) | st.just(0)),
    )


@st.composite
def draw_tensor(draw, min_size=0):
    """Draws a tensor whose elements have a wide range of magnitudes, including exact zeros."""
    leading = draw(
        st.lists(st.integers(min_size, 9) | st.just(35), max_size=3).filter(lambda sizes: sizes.count(35) < 2)
    )
    shape = (*leading, draw(st.integers(min_size, 70) | st.sampled_from([64, 96, 128, 256, 257, 1100])))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    exponents = torch.randint(-draw(st.sampled_from([1, 12, 150])), 2, shape, generator=generator)
    values = torch.randn(shape, generator=generator) * 2.0**exponents * 2.0 ** draw(st.sampled_from([0, 0, -20, -125]))
    return (values * (torch.rand(shape, generator=generator) > 0.1)).to(draw(st.sampled_from(DTYPES)))


@st.composite
def draw_problem(draw, min_size=0):
    x = draw(draw_tensor(min_size))
    return x, draw(draw_scheme(x.ndim))
