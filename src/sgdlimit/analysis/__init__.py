"""From runs to statements: errors, fits and verdicts."""
