"""The capacity planner behind `kvtide replay`. Only the command is public."""
