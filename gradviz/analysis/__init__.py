"""What several rules need to turn facts into words and pictures: names, lineage, graphs, timelines."""
