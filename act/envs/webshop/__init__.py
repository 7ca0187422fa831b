"""WebShop (Yao et al., 2022): an engine of our own over the official data files."""

from act.envs.webshop.env import WebShop, WebShopOptions

__all__ = ["WebShop", "WebShopOptions"]
