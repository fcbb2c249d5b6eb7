"""What each command does, as plain functions over run folders."""
