"""The cones that the interior-point engine works over, one to a file."""
