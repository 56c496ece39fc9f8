"""What is behind `kvtide replay`. Only the command is public."""
