"""Other tools' formats, each turned into records with OpenAI-style `messages`."""
