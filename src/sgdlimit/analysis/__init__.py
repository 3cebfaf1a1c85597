"""From runs to statements: errors, fits, verdicts and charts."""
