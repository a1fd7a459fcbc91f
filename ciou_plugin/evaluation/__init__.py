"""AP and AR, results files, and differences with their intervals."""
