"""What users declare: agents, tools and their strict schemas."""
