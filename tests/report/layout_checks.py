"""What the browser tests of the HTML pages share."""

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]

# Every label must lie inside its SVG element and overlap no other label.
FIND_LAYOUT_ERRORS = """() => {
  const errors = [];
  for (const svg of document.querySelectorAll("figure [role=img] svg")) {
    const frame = svg.getBoundingClientRect(), name = svg.parentElement.ariaLabel;
    const labels = [...svg.querySelectorAll("text")].map(t => [t.textContent, t.getBoundingClientRect()]);
    labels.forEach(([text, a], index) => {
      if (a.left < frame.left - 1 || a.right > frame.right + 1 ||
          a.top < frame.top - 1 || a.bottom > frame.bottom + 1) errors.push(`${name}: ${text} is clipped`);
      for (const [other, b] of labels.slice(index + 1))
        if (Math.min(a.right, b.right) - Math.max(a.left, b.left) > 0 &&
            Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2) errors.push(`${name}: ${text} overlaps ${other}`);
    });
  }
  if (document.documentElement.scrollWidth > innerWidth) errors.push("the page overflows horizontally");
  return errors;
}"""  # noqa: E501
