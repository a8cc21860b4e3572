"""The optimizer plugin interface: the problem, its curvature and convex form, and base classes."""
