"""What is asked of a model for each row: prompts, schemas and formatters. Plain Python, with no Beam."""
