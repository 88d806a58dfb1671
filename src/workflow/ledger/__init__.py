"""Operations: each is one side effect, however many ask for it. Nothing here knows of models, agents or turns."""
