"""What the callbacks for other libraries' trainers have in common."""
