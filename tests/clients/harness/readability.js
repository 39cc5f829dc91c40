// Runs in the page, and returns a description of each text that has too little contrast or does not fit.

() => {
  /** WCAG 2's level AA, for text of any size. */
  const LEAST_CONTRAST = 4.5;
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });

  /** Paints the colours over one another, and returns the result's relative luminance. */
  function luminance(colours) {
    for (const colour of ["white", ...colours]) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => linear(byte / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue;
  }

  const backgrounds = (element) =>
    element ? [...backgrounds(element.parentElement), getComputedStyle(element).backgroundColor] : [];

  /** Returns the styles of the texts that an element itself shows. */
  function textStyles(element) {
    const hasText = [...element.childNodes].some((node) => node instanceof Text && node.data.trim());
    const added = ["::before", "::after"].map((part) => getComputedStyle(element, part));
    return [
      ...(hasText || element.matches("input") ? [getComputedStyle(element)] : []),
      ...(element.placeholder ? [getComputedStyle(element, "::placeholder")] : []),
      ...added.filter((style) => style.content.startsWith('"')),
    ];
  }

  const faults = [];
  const width = document.documentElement.clientWidth;
  if (document.documentElement.scrollWidth > width) faults.push("the page scrolls sideways");
  for (const element of document.body.querySelectorAll("*")) {
    if (!element.checkVisibility()) continue;
    const text = `<${element.localName}> ${element.textContent.slice(0, 40)}`;
    for (const style of textStyles(element)) {
      const behind = [...backgrounds(element), style.backgroundColor];
      const colour = element instanceof SVGElement ? style.fill : style.color;
      const [darker, lighter] = [luminance(behind), luminance([...behind, colour])].sort((a, b) => a - b);
      const contrast = (lighter + 0.05) / (darker + 0.05);
      if (contrast < LEAST_CONTRAST) faults.push(`${text} has a contrast of ${contrast.toFixed(2)}`);
      const edge = element.closest("section")?.getBoundingClientRect().right ?? width;
      if (element.getBoundingClientRect().right > edge) faults.push(`${text} sticks out of its card`);
    }
  }
  return faults;
};
