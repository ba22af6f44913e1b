import { format } from './markdown.js';

export interface Series {
  name: string;
  /** One for each tick, where it was measured. */
  values: (number | undefined)[];
}

export interface Chart {
  title: string;
  /** What produced the figures. */
  caption: string;
  xLabel: string;
  yLabel: string;
  ticks: string[];
  series: Series[];
  /** A level to draw a line at. */
  mark?: { value: number; label: string };
}

/** Okabe and Ito's colours, which colour-blind readers can tell apart. */
const colours = ['#999999', '#e69f00', '#009e73', '#cc79a7', '#56b4e9', '#0072b2', '#d55e00'] as const;
const [width, height] = [780, 420];
const area = { left: 64, right: 590, top: 60, bottom: 360 } as const;

/** Lines over evenly spaced ticks, on a logarithmic scale. */
export function lineChart({ title, caption, xLabel, yLabel, ticks, series, mark }: Chart): string {
  const values = series.flatMap((each) => each.values).filter((value): value is number => (value ?? 0) > 0);
  const low = Math.floor(Math.log10(Math.min(...values)));
  const high = Math.max(low + 1, Math.ceil(Math.log10(Math.max(...values))));
  const x = (index: number): number =>
    Math.round(area.left + ((index + 0.5) * (area.right - area.left)) / ticks.length);
  const y = (value: number): number =>
    Math.round(area.bottom - ((Math.log10(value) - low) * (area.bottom - area.top)) / (high - low));
  const level = (value: number, style: string): string =>
    `<path d="M${area.left} ${y(value)}H${area.right}" ${style}/>`;

  const parts = [
    `<title>${escapeText(title)}</title><rect width="${width}" height="${height}" fill="#fff"/>`,
    text(area.left, 24, title, 'font-size="16" font-weight="bold"'),
    text(area.left, 43, caption, 'font-size="11" fill="#555"'),
    text((area.left + area.right) / 2, area.bottom + 44, xLabel, 'text-anchor="middle"'),
    text(
      0,
      0,
      yLabel,
      `text-anchor="middle" transform="translate(16 ${(area.top + area.bottom) / 2}) rotate(-90)"`,
    ),
    ...ticks.map((tick, index) => text(x(index), area.bottom + 20, tick, 'text-anchor="middle"')),
  ];
  for (let power = low; power <= high; power++) {
    parts.push(
      level(10 ** power, 'stroke="#ddd"'),
      text(area.left - 8, y(10 ** power) + 4, format(10 ** power), 'text-anchor="end"'),
    );
  }
  if (mark && mark.value <= 10 ** high) {
    parts.push(
      level(mark.value, 'stroke="#000" stroke-dasharray="5 4"'),
      text(area.right, y(mark.value) - 5, mark.label, 'text-anchor="end"'),
    );
  }
  for (const [index, { name, values }] of series.entries()) {
    const colour = colours[index % colours.length];
    const points = values.flatMap((value, tick) => (value && value > 0 ? [[x(tick), y(value)]] : []));
    const legendY = area.top + 10 + 24 * index;
    parts.push(
      `<polyline points="${points.join(' ')}" fill="none" stroke="${colour}" stroke-width="2.5"/>`,
      ...points.map(([cx, cy]) => `<circle cx="${cx}" cy="${cy}" r="3.5" fill="${colour}"/>`),
      `<path d="M${area.right + 14} ${legendY}h20" stroke="${colour}" stroke-width="4"/>`,
      text(area.right + 40, legendY + 4, name),
    );
  }
  return `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${width} ${height}" font-family="sans-serif" font-size="13">\n${parts.join('\n')}\n</svg>\n`;
}

function text(x: number, y: number, content: string, attributes = ''): string {
  return `<text x="${x}" y="${y}" ${attributes}>${escapeText(content)}</text>`;
}

function escapeText(content: string): string {
  return content.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);
}
