"""Runs, recordings and Parquet data in S3, Google Cloud Storage and Azure Blob Storage."""
