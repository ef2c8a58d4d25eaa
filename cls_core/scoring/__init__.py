"""One object per problem, with its targets, loss, metrics and decisions."""
