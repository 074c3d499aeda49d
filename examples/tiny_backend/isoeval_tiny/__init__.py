"""The isoeval backend of tinynn."""
