"""`suggest_rule`: proposes factors, tries to refute each, and names those that stand."""
