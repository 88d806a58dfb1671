"""Operations that a task inherits from earlier ones, as a follow-up and a redo do."""
