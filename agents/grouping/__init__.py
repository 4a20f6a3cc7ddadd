"""From what a network says of nearby pixels to whole objects, for every coloring agent."""
