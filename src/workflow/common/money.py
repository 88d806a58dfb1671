"""Amounts of US dollars."""

# Costs are rounded to this, so that adding floats leaves no tail of digits.
COST_DIGITS = 10


def dollars(amount: float) -> str:
    """Cents, and below a dollar as many places as a single response needs."""
    if amount >= 1 or amount == 0:
        return f"${amount:,.2f}"
    whole, _, fraction = f"{max(amount, 1e-6):.6f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"
