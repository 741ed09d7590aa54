"""What the rest of infra/ stands on: errors, batches, seeding, processes and safe files."""
