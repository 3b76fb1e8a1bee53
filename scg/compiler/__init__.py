"""From a frozen graph to a differentiated program. `pipeline.py` lists the stages."""
