import { expect, test } from '@playwright/test';
import { columnEdges, lossScale } from '../../src/view/gradients/readings';

test('a heat map’s columns are as wide as the steps between their readings', () => {
  expect(columnEdges([0, 1, 2, 3])).toEqual([0, 0.25, 0.5, 0.75, 1]);
  expect(columnEdges([10, 11, 16])).toEqual([0, 1 / 9, 6 / 9, 1]);
  expect(columnEdges([5])).toEqual([0, 1]);
});

test('a loss that explodes gets a log scale, unless it is ever negative', () => {
  expect(lossScale([4, 0.01])).toBe('linear');
  expect(lossScale([4, 1e30, 'nonfinite'])).toBe('log');
  expect(lossScale([-4, 4, 1e30])).toBe('linear');
});
