"""Prints the registry's capabilities report."""

from collections import defaultdict
from typing import Any


def print_capabilities(report: dict[str, Any]) -> None:
    for device in report["devices"]:
        driver = (
            f", driver {device['driver']}"
            if device["driver"]
            else "".join(f", {feature}" for feature in device["features"])
        )
        print(f"{device['device']}: {device['name']} ({device['architecture']}{driver})")
        print("  " + ", ".join(f"{name} {version}" for name, version in device["libraries"].items()))
        for backend, reason in device["unusable"].items():
            print(f"  {backend}: {reason}")
        for backend, conversions in device["conversions"].items():
            for name, error_message in conversions.items():
                print(f"  {backend}: {error_message or f'the {name} conversion is right'}")
    # Groups the requests that have the same selected kernel and rejection reasons.
    outcomes: dict[tuple[str, ...], dict[str, dict[str, list[str]]]] = defaultdict(
        lambda: defaultdict(lambda: defaultdict(list))
    )
    for choice in report["choices"]:
        kernels_by_reason = defaultdict(list)
        for alternative in choice["others"]:
            kernels_by_reason[alternative["reason"]].append(alternative["kernel"])
        heading = f"{choice['kernel']} on {choice['device']}, and {choice['for_strided']} for strided tensors"
        outcome = (heading, *(f"not {', '.join(kernels)}: {reason}" for reason, kernels in kernels_by_reason.items()))
        outcomes[outcome][choice["scheme"]][choice["operation"]].append(choice["dtype"])
    for (heading, *reasons), schemes in outcomes.items():
        print(f"\n{heading}, at the shape {report['shape']}")
        for scheme, operations in schemes.items():
            print(f"  {scheme:10} " + "; ".join(f"{name} {', '.join(dtypes)}" for name, dtypes in operations.items()))
        print(*(f"  {reason}" for reason in reasons), sep="\n")
