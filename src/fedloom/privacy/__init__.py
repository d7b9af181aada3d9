"""What runs with either unit of differential privacy may show, and what they have spent together."""
