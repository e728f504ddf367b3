"""Ways to run the target model over draft trees."""
