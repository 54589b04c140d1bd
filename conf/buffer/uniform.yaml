# @package algo
# An off-policy algorithm's own default, which needs no key.
