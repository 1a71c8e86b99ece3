"""A Matplotlib style that reads on a light page and on a dark one."""

from importlib.util import find_spec

from shardwise.analysis.draw.svg import COLOURS, GREY


def apply_plot_style() -> None:
    """Gives plots a transparent ground, mid-grey ink and `draw`'s colours."""
    if find_spec("matplotlib") is None:
        return
    import matplotlib as mpl

    mpl.rc("figure", figsize=(5.2, 3.0), dpi=120, facecolor="none")
    mpl.rc("font", size=11)
    mpl.rc("text", color=GREY)
    mpl.rc("xtick", color=GREY)
    mpl.rc("ytick", color=GREY)
    mpl.rc("axes", facecolor="none", edgecolor=GREY, labelcolor=GREY)
    mpl.rc("axes.spines", top=False, right=False)
    mpl.rc("grid", color=GREY, alpha=0.25)
    mpl.rc("legend", frameon=False)
    # Yellow is lost on a light page, and wine on a dark one.
    colours = [COLOURS[index] for index in (4, 1, 2, 5, 0, 6)]
    mpl.rc("axes", prop_cycle=f"cycler(color={colours})")
