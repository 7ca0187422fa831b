"""Turns states into chats and tokens, and replies back into actions."""
