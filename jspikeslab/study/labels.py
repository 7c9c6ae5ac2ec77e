"""The names of scores, settings and methods in tables and figures."""

from collections.abc import Sequence

import pandas as pd

SCORE_TITLES = {
    "l2_error": "Estimation error",
    "fdp": "False discovery rate",
    "true_model_mass": "Mass on the true model",
    "sigma_hat": "Estimate of sigma",
    "missing_share": "Missing fraction",
    "max_pip_mcse": "Largest PIP standard error",
    "l2_radius": "Posterior radius",
    "l2_ratio": "Estimation error / rate",
    "prediction_ratio": "Prediction error / rate",
    "mass_supersets": "Mass on supersets",
    "mass_overfitted": "Mass on the set of Theorem 4.2",
    "mass_contraction": "Mass on the set of Theorem 3.7",
    "assumption_met": "Assumption 2.1 met",
}
SYMBOLS = ("epsilon_n", "L_n", "r_n")  # names that keep their case and their subscript
NAME_COLUMNS = ("method", "preset")  # whose values need no key in a method's name


def format_score_title(score: str) -> str:
    """Return the heading of a score.

    Examples:
        >>> format_score_title("fdp"), format_score_title("M2_achieved_upper")
        ('False discovery rate', 'M2 achieved (upper bound)')
    """
    name, _, suffix = score.rpartition("_")
    if suffix in ("lower", "upper"):
        return f"{format_score_title(name)} ({suffix} bound)"
    if score.startswith(SYMBOLS):
        return score.replace("_achieved", " achieved")
    return SCORE_TITLES.get(score, score[0].upper() + score[1:].replace("_", " "))


def format_value(value: object) -> str:
    """Return a setting's value as text, which is empty if the setting does not apply."""
    if pd.isna(value):
        return ""
    return repr(float(value)).removesuffix(".0") if isinstance(value, float) else str(value)


def format_settings(settings: pd.DataFrame, columns: Sequence[str]) -> pd.Series:
    """Return, for each row, the values of `columns` that apply to it as one string.

    Examples:
        >>> settings = pd.DataFrame({"method": ["bayes", "scad"], "pip_tol": [0.1, None]})
        >>> format_settings(settings, ["method", "pip_tol"]).tolist()
        ['bayes, pip_tol = 0.1', 'scad']
    """
    method_names = {None, *settings.get("method", ())}

    def format_row(row: pd.Series) -> str:
        values = row.dropna().to_dict()
        if values.get("method") == "bayes" and values.get("preset") not in method_names:
            del values["method"]  # only that method has presets
        return ", ".join(
            format_value(value) if key in NAME_COLUMNS else f"{key} = {format_value(value)}"
            for key, value in values.items()
        )

    rows = settings[list(columns)].astype(object).iterrows()
    return pd.Series([format_row(row) for _, row in rows], settings.index, object)


def find_varying_columns(settings: pd.DataFrame) -> list[str]:
    """Return the columns that vary, and therefore distinguish the rows of `settings`."""
    filled = settings.astype(object).fillna("")
    axes = [name for name, values in settings.items() if values.nunique() > 1]
    for name in filled.columns.drop(axes):  # a key may be set in only some of the tables
        if _count_distinct_rows(filled[[*axes, name]]) > _count_distinct_rows(filled[axes]):
            axes.append(name)
    return axes


def _count_distinct_rows(frame: pd.DataFrame) -> int:
    return len(set(frame.itertuples(index=False, name=None))) or 1
