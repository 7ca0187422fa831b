"""The nouns of a product's title, by which the reward compares kinds of product."""

import threading
from functools import cache
from typing import Any

from act.envs.webshop.products import Product
from act.errors import DISTRIBUTION, MissingError

_TAGGING = threading.Lock()


def title_nouns(product: Product) -> list[str]:
    if product.nouns is not None:
        return product.nouns
    with _TAGGING:
        tokens = tagger()(product.title)
        return [token.text.lower() for token in tokens if token.pos_ in ("NOUN", "PROPN")]


@cache
def tagger() -> Any:
    try:
        import spacy

        return spacy.load("en_core_web_sm", exclude=["parser", "ner", "lemmatizer"])
    except (ImportError, OSError) as error:
        raise MissingError(
            "WebShop's reward needs the nouns of every title. No title_nouns*.json in WEBSHOP_DATA "
            "lists them all, and spaCy's en_core_web_sm is not installed. Run:\n"
            f'  pip install "{DISTRIBUTION}[webshop]"\n'
            "  python -m spacy download en_core_web_sm\n"
            "conda-forge has the model too, as spacy-model-en_core_web_sm."
        ) from error
