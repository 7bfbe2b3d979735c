"""Why requests are refused: the closed set of values that the `reason` label takes."""

# The request was in order, and the server could not take it. These spend the availability budget.
SERVER_REASONS = ("queue_full", "bodies_full", "unavailable", "internal_error")

CLIENT_REASONS = (
    "invalid_json",
    "invalid_value",
    "invalid_schema",
    "unsupported_value",
    "missing_required_parameter",
    "limit_exceeded",
    "context_length_exceeded",
    "body_too_large",
    "reply_too_large",
    "request_timeout",
    "client_closed",
    "invalid_api_key",
    "host_not_allowed",
    "origin_not_allowed",
    "model_not_found",
    "previous_response_not_found",
    "item_not_found",
)

OTHER = "other"
REASONS = (*SERVER_REASONS, *CLIENT_REASONS, OTHER)


def reason_of(code: str) -> str:
    return code if code in REASONS else OTHER
