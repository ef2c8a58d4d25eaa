"""The graph task: node classification with Graph-BERT."""
