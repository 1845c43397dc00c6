"""The deployment with no server: `gate plan`, `gate sandbox` and `gate publish`, in a workflow."""
