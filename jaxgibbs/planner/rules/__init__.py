"""One file for each rule and the update that it proposes. A rule never imports another."""
