"""The job, the policy, the plan and the precisions, as plain values."""
