"""Small weights in a model that computes in floats. docs/small-weights.md has the forms and what each costs."""
