"""The operator: an admission webhook, kopf watches, and what is reported from them."""
