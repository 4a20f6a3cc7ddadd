"""What a run stores: its folder, its checkpoints, and the migrations from earlier formats."""
