"""All that the patch knows of the internals of the agent, of torch's launcher and of uvicorn."""
