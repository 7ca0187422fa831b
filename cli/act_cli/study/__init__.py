"""A recipe's plan, and how it is carried out."""

from act_cli.study.runner import run_recipe

__all__ = ["run_recipe"]
